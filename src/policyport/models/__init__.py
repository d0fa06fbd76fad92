"""Model families, the blocks that they are made of, and the deployable step."""
