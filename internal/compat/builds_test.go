//go:build compat

package compat_test

import (
	"bufio"
	"bytes"
	"context"
	"flag"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/testbed"
)

var buildsDir = flag.String("builds", "", "the folder in which scripts/compat has put a folder of programs for each build")

// A build names a folder of programs: those of a release, or today's.
type build string

const today build = "today"

// eachRelease runs test as a subtest for each release.
func eachRelease(t *testing.T, test func(t *testing.T, release build)) {
	folders, err := os.ReadDir(*buildsDir)
	require.NoError(t, err, `run these tests with "scripts/test compat"`)
	require.Greater(t, len(folders), 1, "no release has been built")
	for _, folder := range folders {
		if build(folder.Name()) != today {
			t.Run(folder.Name(), func(t *testing.T) { test(t, build(folder.Name())) })
		}
	}
}

// A pairing says which build dials and which listens.
type pairing struct{ dialler, listener build }

func (p pairing) String() string { return string(p.dialler + " dials " + p.listener) }

func pairings(release build) []pairing { return []pairing{{release, today}, {today, release}} }

// eachPairing runs test as a subtest with each release as the dialler, and as the listener.
func eachPairing(t *testing.T, test func(t *testing.T, p pairing)) {
	eachRelease(t, func(t *testing.T, release build) {
		for _, p := range pairings(release) {
			t.Run(p.String(), func(t *testing.T) { test(t, p) })
		}
	})
}

// command returns one of the build's programs, with its arguments split at spaces.
// It is killed when the test ends, or if it hangs.
func (b build) command(t *testing.T, line string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), 2*testbed.Patience)
	t.Cleanup(cancel)
	words := strings.Fields(line)
	return exec.CommandContext(ctx, filepath.Join(*buildsDir, string(b), words[0]), words[1:]...)
}

// run returns the output of a program, which must exit with the given status.
func (b build) run(t *testing.T, status int, line string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := b.command(t, line)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	require.Equal(t, status, cmd.ProcessState.ExitCode(), "%s: %s: %v\n%s%s", b, line, err, stdout, &stderr)
	return string(stdout)
}

// A process is a running program. Its error output goes to the test's log.
type process struct {
	name   string
	cmd    *exec.Cmd
	stdin  io.WriteCloser
	stdout *bufio.Reader
}

func (b build) start(t *testing.T, line string) *process {
	t.Helper()
	p := &process{name: string(b) + ": " + line, cmd: b.command(t, line)}
	var stderr bytes.Buffer
	p.cmd.Stderr = &stderr
	stdout, err := p.cmd.StdoutPipe()
	require.NoError(t, err)
	p.stdout = bufio.NewReader(stdout)
	p.stdin, err = p.cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, p.cmd.Start())
	t.Cleanup(func() {
		_ = p.cmd.Wait() // The end of the test has killed it, unless it had exited.
		if stderr.Len() > 0 {
			t.Logf("%s\n%s", p.name, &stderr)
		}
	})
	return p
}

func (p *process) readLine(t *testing.T) string {
	t.Helper()
	line, err := p.stdout.ReadString('\n')
	require.NoError(t, err, "%s has failed or hung", p.name)
	return strings.TrimSpace(line)
}
