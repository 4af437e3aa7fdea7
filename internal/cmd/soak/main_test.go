package main

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/testbed"
)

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
