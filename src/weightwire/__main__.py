from weightwire.cli import main

main()
