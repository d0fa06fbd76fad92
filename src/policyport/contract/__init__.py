"""What every other part agrees on: ports, spaces, the manifest, tolerances. Never imports torch."""
