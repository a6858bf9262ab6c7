"""One module per vendor. Each imports its SDK only when a run is opened."""
