"""The network, its weights and adapters, the GPU that holds it, and the Muon optimiser."""
