"""Each family's options, under upstream's names. Nothing here imports torch, so listing them is quick."""
