"""Drive the ServerApp and ClientApp without a SuperLink: in this process, or on Ray."""
