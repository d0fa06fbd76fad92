from policyport.cli.main import main

main()
