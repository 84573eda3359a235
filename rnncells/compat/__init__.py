"""Every private name of torch and Triton that rnncells uses, each behind a probe."""
