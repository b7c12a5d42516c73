"""Every use of what Flower and Ray do not document. Each has its reason, and a test."""
