"""FedCova on noisy digits, in an app that is otherwise plain Flower and PyTorch."""
