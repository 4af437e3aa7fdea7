package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/testbed"
)

func TestBenchmarksRunOnSharedMemory(t *testing.T) {
	for _, line := range []string{"pingpong", "bibw -W 4 --api buffers", "get", "alltoall -n 3 --api messages"} {
		rows := runForRows(t, line+" --shared-memory -c -i 2 -x 1 -m 64k:64k")
		require.Len(t, rows, 1, line)
		assert.Equal(t, "shm", rows[0].Transport, line)
		assert.GreaterOrEqual(t, rows[0].SharedMemoryBytes, int64(2*64<<10), line)
		assert.Zero(t, rows[0].TCPBytes+rows[0].EagerBytes, line)
	}
}

func TestCompareHasAColumnForSharedMemory(t *testing.T) {
	stdout, _ := runCommand(t, 0, "pingpong --compare --shared-memory -i 2 -x 1 -m 4")
	assert.Contains(t, stdout, "# Transport: shared memory\n")
	assert.Contains(t, stdout, "SHM / TCP")
}

func TestDeviceCompareHasSharedMemoryBesideRDMA(t *testing.T) {
	stdout, _ := runCommand(t, 0, "pingpong --compare --shared-memory -i 2 -x 1 -m 4 --device "+testbed.Devices(t)[0])
	assert.Contains(t, stdout, "SHM / RDMA")
}

func TestARunAgainstAPeerDoesNotPassOnTCP(t *testing.T) {
	_, stdout, _ := startCommand(t, "pingpong --listen 127.0.0.1:0 --mode tcp")
	require.True(t, stdout.Scan())
	_, stderr := runCommand(t, 1, "pingpong --shared-memory -i 2 -m 1", strings.TrimPrefix(stdout.Text(), listening))
	assert.Contains(t, stderr, "the run is on TCP")
	assert.Contains(t, stderr, "did not propose shared memory")
}
