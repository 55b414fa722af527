from hotseat_server.cli import main

main()
