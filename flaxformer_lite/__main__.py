from flaxformer_lite.cli.main import main

main()
