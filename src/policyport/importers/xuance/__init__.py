"""XuanCe 1.x: the checkpoints of its value-based, deterministic and hybrid agents."""
