"""The processes of a deployment, and the files and keys that they start from."""
