// Command verbline runs verbline's benchmarks and its doctor. "verbline help" lists its commands.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"

	"github.com/verbline/verbline/bench"
)

// A command is what the first argument chooses.
type command struct {
	name, summary string
	run           func(args []string, stdout, stderr io.Writer) error
}

func commands() (all []command) {
	for _, b := range bench.Benchmarks() {
		all = append(all, benchmarkCommand(b))
	}
	return append(all, doctorCommand(), versionCommand(), helpCommand())
}

func findCommand(name string) (command, error) {
	for _, c := range commands() {
		if c.name == name {
			return c, nil
		}
	}
	return command{}, fmt.Errorf("%q is not a command", name)
}

// A usageError is a mistake on the command line.
type usageError struct{ error }

func main() { os.Exit(run(os.Args[1:], os.Stdout, os.Stderr)) }

// run returns the exit status: 1 for a failure, and 2 for a usageError.
func run(args []string, stdout, stderr io.Writer) int {
	if len(args) == 0 {
		listCommands(stderr)
		return 2
	}
	name := args[0]
	switch name {
	case "-h", "-help", "--help":
		name = "help"
	case "-version", "--version":
		name = "version"
	}
	c, err := findCommand(name)
	if err != nil {
		fmt.Fprintf(stderr, "verbline: %v\n\n", err)
		listCommands(stderr)
		return 2
	}
	err = c.run(args[1:], stdout, stderr)
	if err == nil || errors.Is(err, flag.ErrHelp) {
		return 0
	}
	fmt.Fprintf(stderr, "verbline %s: %v\n", c.name, err)
	if !errors.As(err, new(usageError)) {
		return 1
	}
	if c.name == "help" {
		fmt.Fprintln(stderr, "Run 'verbline help' for a list of commands.")
	} else {
		fmt.Fprintf(stderr, "Run 'verbline help %s' for its usage.\n", c.name)
	}
	return 2
}
