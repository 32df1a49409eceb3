"""What weightwire is compared with. The modules are apart because their Pythons are."""
