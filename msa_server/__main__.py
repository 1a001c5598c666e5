from msa_server.cli.app import main

main()
