"""What people read about a job: its plan in the terminal, a run's report, and the model card."""
