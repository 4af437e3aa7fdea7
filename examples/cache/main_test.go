package main

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

const summary = "4 clients each stored 256 KiB, and loaded another's\n"

func output(t *testing.T, mode, device string) string {
	t.Setenv("VERBLINE_MODE", mode)
	t.Setenv("VERBLINE_DEVICE", device)
	defer conn.Default().Close() // The next one reads the variables again.
	var out strings.Builder
	require.NoError(t, run(&out, 4, 2))
	assert.Zero(t, conn.Default().Stats().Buffers)
	return out.String()
}

func TestExample(t *testing.T) {
	assert.Regexp(t, "^"+summary+"over TCP: .*the mode is TCPOnly\n$", output(t, "tcp", ""))
}

func TestDeviceExample(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		assert.Equal(t, summary+device+" moved 2048 KiB to and from the server's memory\n", output(t, "rdma", device))
	})
}

func TestBadSizesAreRefused(t *testing.T) {
	for _, sizes := range [][2]int{{0, 1}, {1, 0}, {-1, -1}, {65, 1}, {1, 1 << 30}} {
		assert.ErrorContains(t, run(io.Discard, sizes[0], sizes[1]), "give a store", sizes)
	}
}
