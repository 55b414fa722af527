from hotseat_router.cli import main

main()
