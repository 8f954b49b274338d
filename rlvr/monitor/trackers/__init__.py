"""Copies of a run for W&B, TensorBoard, MLflow and Trackio. Each is written by a process of its own."""
