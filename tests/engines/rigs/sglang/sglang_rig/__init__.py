"""Test only: lets the official SGLang wheel start on a CPU. No kernel is replaced."""
