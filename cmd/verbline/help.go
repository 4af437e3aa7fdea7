package main

import (
	"errors"
	"fmt"
	"io"
)

const helpSynopsis = `Usage: verbline help [COMMAND]

Lists the commands, or shows the usage and flags of one.
`

func helpCommand() command {
	return command{"help", "list the commands, or show the flags of one", runHelp}
}

func runHelp(args []string, stdout, stderr io.Writer) error {
	names, err := newFlagSet(helpSynopsis).parse(args, stdout)
	switch {
	case err != nil:
		return err
	case len(names) == 0:
		listCommands(stdout)
		return nil
	case len(names) > 1:
		return usageError{errors.New("give at most one command")}
	}
	c, err := findCommand(names[0])
	if err != nil {
		return usageError{err}
	}
	return c.run([]string{"--help"}, stdout, stderr)
}

func listCommands(w io.Writer) {
	fmt.Fprint(w, "Usage: verbline COMMAND [FLAG...] [HOST:PORT]\n\n")
	for _, c := range commands() {
		fmt.Fprintf(w, "  %-9s %s\n", c.name, c.summary)
	}
	fmt.Fprint(w, "\nRun 'verbline help COMMAND' for its flags.\n")
}
