from policyport.cli.main import run

run()
