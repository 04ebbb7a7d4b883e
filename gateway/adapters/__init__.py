"""LoRA adapters: which names there are, which replicas have them, and loading them where they are needed."""
