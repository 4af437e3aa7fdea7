package ports

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestListAllowsWhatItNames(t *testing.T) {
	list, err := ParseList("mlx5_0, QEDR1:2")
	require.NoError(t, err)
	assert.Equal(t, List{{"mlx5_0", 0}, {"QEDR1", 2}}, list)
	for id, allowed := range map[ID]bool{
		{"mlx5_0", 1}: true, {"mlx5_0", 2}: true, {"qedr1", 2}: true, {"qedr1", 0}: true,
		{"qedr1", 1}: false, {"mlx5_01", 1}: false, {"mlx5", 1}: false, {"", 0}: false,
	} {
		assert.Equal(t, allowed, list.Has(id.Device, id.Num), "%v", id)
		assert.True(t, List(nil).Has(id.Device, id.Num))
	}
}

func TestSharedBitsEndAtTheFirstDifference(t *testing.T) {
	for other, want := range map[string]int{"2001:db8::1": 128, "2001:db8::": 127, "2001:db9::1": 31, "a001:db8::1": 0} {
		assert.Equal(t, want, SharedBits(netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr(other)), other)
	}
}
