from distread.cli import main

main()
