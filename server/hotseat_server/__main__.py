from hotseat_server.cli.main import main

main()
