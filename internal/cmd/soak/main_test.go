package main

import (
	"io"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/testbed"
)

func TestMain(m *testing.M) {
	actAsNeighbour()
	m.Run()
}

func TestSoakOfSharedMemory(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("shared memory needs Linux")
	}
	require.NoError(t, run(strings.Fields("-shared-memory -for 2s -calm 200ms -conns 4"), t.Output()))
}

func TestSoakFailsWithoutRDMA(t *testing.T) {
	err := run(strings.Fields("-devices absent0 -for 1s"), io.Discard)
	require.ErrorContains(t, err, "no connection on RDMA")
}

func TestTwoHostsSoak(t *testing.T) {
	testbed.Meet(t, "started")
	require.NoError(t, run(strings.Fields("-for 5s -calm 2s -conns 4"), t.Output()))
	testbed.Meet(t, "finished")
}

func TestTwoHostsSoakOnRails(t *testing.T) {
	testbed.Meet(t, "started")
	require.NoError(t, run(strings.Fields("-rails -for 5s -calm 2s -conns 4"), t.Output()))
	testbed.Meet(t, "finished")
}
