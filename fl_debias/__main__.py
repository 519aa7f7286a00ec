from fl_debias.cli import main

main()
