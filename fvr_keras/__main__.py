from fvr_keras.cli import main

main()
