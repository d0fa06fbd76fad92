"""What training a family needs besides its network: batches from views, sequence padding, and losses."""
