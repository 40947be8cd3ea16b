from tensorex_server.cli import main

main()
