from tensorex_server.cli.main import main

main()
