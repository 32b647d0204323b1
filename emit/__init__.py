"""From kernel IR to source text and export bundles."""
