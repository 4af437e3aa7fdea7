package conn_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
)

// Applications put handles in their own protocols, so these bytes must not change.
var goldenHandle = []byte("\x01\x05" + "\x08\x07\x06\x05\x04\x03\x02\x01" + "\x14\x13\x12\x11\x00\x00\x00\x00")

func TestGoldenHandle(t *testing.T) {
	var h conn.Handle
	require.NoError(t, h.UnmarshalBinary(goldenHandle))
	assert.Equal(t, 0x11121314, h.Size())
	assert.Equal(t, conn.MayGet|conn.MayUpdate, h.Rights())
	encoded, err := h.AppendBinary([]byte("x"))
	require.NoError(t, err)
	assert.Equal(t, append([]byte("x"), goldenHandle...), encoded)

	was := h
	for name, bad := range map[string][]byte{
		"empty": nil, "short": goldenHandle[:17], "long": slices.Concat(goldenHandle, []byte{0}),
		"another version": slices.Concat([]byte{2}, goldenHandle[1:]), "a negative size": slices.Concat(goldenHandle[:17], []byte{0x80}),
	} {
		assert.ErrorContains(t, h.UnmarshalBinary(bad), "not a window's handle", name)
		assert.Equal(t, was, h)
	}
}

func FuzzHandle(f *testing.F) {
	f.Add(goldenHandle)
	f.Fuzz(func(t *testing.T, b []byte) {
		var h conn.Handle
		if h.UnmarshalBinary(b) != nil {
			require.Zero(t, h)
			return
		}
		require.GreaterOrEqual(t, h.Size(), 0)
		encoded, err := h.MarshalBinary()
		require.NoError(t, err)
		require.Equal(t, b, encoded)
	})
}
