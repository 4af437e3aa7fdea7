package main

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

const lookups = "colour: \"green\" true\nshape: \"\" false\n"

func output(t *testing.T, mode, device string) string {
	t.Setenv("VERBLINE_MODE", mode)
	t.Setenv("VERBLINE_DEVICE", device)
	defer conn.Default().Close() // The next one reads the variables again.
	var out strings.Builder
	require.NoError(t, run(&out))
	assert.Zero(t, conn.Default().Stats().Buffers)
	return out.String()
}

func TestExample(t *testing.T) {
	assert.Regexp(t, "^"+lookups+"over TCP: .*the mode is TCPOnly\n$", output(t, "tcp", ""))
}

func TestDeviceExample(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		assert.Equal(t, lookups+device+" read 2048 bytes of the server's memory\n", output(t, "rdma", device))
	})
}

func TestKeysThatShareASlotEvictEachOther(t *testing.T) {
	transport, err := conn.NewTransport(conn.Config{Mode: conn.TCPOnly})
	require.NoError(t, err)
	defer transport.Close()
	s, err := listen(transport, "127.0.0.1:0")
	require.NoError(t, err)
	defer s.Close()
	c, err := dial(t.Context(), transport, s.Addr())
	require.NoError(t, err)
	defer c.Close()
	require.Equal(t, map[conn.Reason]int64{conn.ReasonDisabled: 2}, transport.Stats().Fallbacks, "both ends are on TCP")

	var rival string
	for i := 0; rival == "" || offsetOf([]byte(rival), c.table.Size()) != offsetOf([]byte("k"), c.table.Size()); i++ {
		rival = fmt.Sprint(i)
	}
	longest := testbed.Bytes(1, maxEntry-len(rival))
	require.NoError(t, c.Store(t.Context(), "k", []byte("v")))
	require.NoError(t, c.Store(t.Context(), rival, longest))
	require.ErrorIs(t, c.Store(t.Context(), "k", make([]byte, maxEntry)), errTooLarge)
	for key, want := range map[string][]byte{"k": nil, rival: longest, "": nil} {
		value, found, err := c.Lookup(t.Context(), key)
		require.NoError(t, err)
		assert.Equal(t, want != nil, found)
		assert.Equal(t, want, value)
	}
}

func TestTornSlotIsAMiss(t *testing.T) {
	old, next := make([]byte, slotSize), make([]byte, slotSize)
	encode(old, []byte("k"), bytes.Repeat([]byte{1}, maxEntry-1))
	encode(next, []byte("k"), bytes.Repeat([]byte{2}, maxEntry-1))
	for at := range slotSize + 1 {
		_, _, ok := decode(slices.Concat(next[:at], old[at:]))
		require.Equal(t, at == 0 || at == slotSize, ok, "torn at %d", at)
	}
}
