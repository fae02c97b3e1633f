from isostain.cli import main

main()
