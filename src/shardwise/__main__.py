from shardwise.cli.main import main

main()
