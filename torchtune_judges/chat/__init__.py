"""What a model wrote, as text: its reasoning and its answer, and a conversation as a transcript."""
