package main

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// helpFor returns the output of a command line that must succeed.
func helpFor(t *testing.T, args ...string) string {
	var stdout strings.Builder
	require.Zero(t, run(args, &stdout, io.Discard), args)
	return stdout.String()
}

func TestHelpListsAndDescribesEveryCommand(t *testing.T) {
	list := helpFor(t, "help")
	for _, c := range commands() {
		require.Contains(t, list, "\n  "+c.name+" ")
		help := helpFor(t, "help", c.name)
		require.Contains(t, help, "verbline "+c.name)
		require.Equal(t, helpFor(t, c.name, "--help"), help)
	}
}

func TestHelpShowsOnlyTheFlagsOfItsCommand(t *testing.T) {
	require.Contains(t, helpFor(t, "help", "reduce"), "--ranks")
	require.NotContains(t, helpFor(t, "help", "pingpong"), "--ranks")
}

func TestUnknownCommandIsNamed(t *testing.T) {
	stdout, stderr := runCommand(t, 2, "pongping")
	require.Empty(t, stdout)
	require.Equal(t, "verbline: \"pongping\" is not a command\n\n"+helpFor(t, "help"), stderr)

	stdout, stderr = runCommand(t, 2, "help pongping")
	require.Empty(t, stdout)
	require.Equal(t, "verbline help: \"pongping\" is not a command\nRun 'verbline help' for a list of commands.\n", stderr)
}

func TestHelpTakesAtMostOneCommand(t *testing.T) {
	stdout, stderr := runCommand(t, 2, "help bw doctor")
	require.Empty(t, stdout)
	require.Contains(t, stderr, "at most one command")
}
