from sayso_adapters.cli import main

main()
