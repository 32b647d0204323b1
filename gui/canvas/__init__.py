"""The node canvas: its geometry, painting and gestures."""
