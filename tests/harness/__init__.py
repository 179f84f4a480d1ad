"""What the Python tests share: running our programs, making inputs, and the PyTorch reference."""
