"""From a `log_metrics` call to tables of float64, on every rank."""
