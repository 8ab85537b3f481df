"""What training optimises. Each objective turns a step's examples into sequences and a loss."""
