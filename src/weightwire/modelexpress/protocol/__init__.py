"""Its messages, and the rules that both ends of it must compute alike."""
