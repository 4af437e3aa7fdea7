package handshake

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/wire"
)

func TestRankingByLinkLayerAndRate(t *testing.T) {
	roce := func(rate int64) way { return way{Rail: Rail{Rate: rate}} }
	iwarp := func(rate int64) way { return way{Rail: Rail{Rate: rate, IWARP: true}} }
	fabric := func(rate int64) way { return way{Rail: Rail{Rate: rate, InfiniBand: true}} }
	spare := func(w way) way {
		w.tier = otherAddress
		return w
	}
	// Ways are named by their first places. Those of one class have "=" between them.
	for want, ways := range map[string][]way{
		"1 0":     {roce(400), fabric(56)},
		"1=3 2 0": {roce(10), roce(100), roce(25), roce(100)},
		"0=2 1":   {roce(100), iwarp(100), roce(100)},
		"0 1=2":   {iwarp(100), roce(100), roce(100)},
		"0 1 2":   {roce(0), roce(100), roce(0)},
		"1 2 0":   {roce(25), roce(100), roce(0)},
		"2 0 1":   {roce(0), roce(100), fabric(0)},
		"2 1 0":   {spare(fabric(200)), roce(25), roce(100)},
	} {
		for i := range ways {
			ways[i].port = i
		}
		rank(ways)
		got := fmt.Sprint(ways[0].port)
		for i, w := range ways[1:] {
			got += fmt.Sprint(map[bool]string{true: "=", false: " "}[w.class == ways[i].class], w.port)
		}
		assert.Equal(t, want, got)
	}
}

// mesh returns a way from each local port to each of the listener's.
func mesh(locals, remotes string) (ways []way) {
	for port, remote := range strings.Fields(remotes) {
		for local := range strings.FieldsSeq(locals) {
			ways = append(ways, way{Rail: Rail{RailID: RailID{ports.ID{Device: local, Num: 1}, remote + ":1"}}, port: port, reach: sameSubnet})
		}
	}
	return ways
}

func paired(ways []way) (names []string) {
	for _, r := range railsOf(pairPorts(ways)) {
		names = append(names, r.Local.Device+strings.TrimSuffix(r.Remote, ":1"))
	}
	return names
}

func TestPortsArePairedWithoutAFullMesh(t *testing.T) {
	assert.ElementsMatch(t, []string{"ax", "by", "cz"}, paired(mesh("a b c", "x y z")))
	assert.ElementsMatch(t, []string{"aa", "bb"}, paired(mesh("a b", "b a")), "namesakes belong together")
	assert.ElementsMatch(t, []string{"ax", "by", "cx", "dy"}, paired(mesh("a b c d", "x y")))
	assert.ElementsMatch(t, []string{"ax", "ay"}, paired(mesh("a", "x y")))
	assert.Len(t, pairPorts(mesh("a b c", "x y z")), 3, "no other way is left to try")
}

func TestPortsArePairedBySubnetAndThenByNearness(t *testing.T) {
	crossed := mesh("a b", "a b")
	crossed[0].reach, crossed[3].reach = routed, routed
	assert.ElementsMatch(t, []string{"ab", "ba"}, paired(crossed))

	planes := mesh("a b", "x y")
	addrs := map[string]string{"a": "10.2.0.1", "b": "10.1.0.1", "x:1": "10.1.7.1", "y:1": "10.2.7.1"}
	for i := range planes {
		w := &planes[i]
		w.reach, w.source = routed, netip.MustParseAddr(addrs[w.Local.Device])
		w.endpoint = wire.Endpoint{Addr: netip.AddrPortFrom(netip.MustParseAddr(addrs[w.Remote]), 1)}
	}
	assert.ElementsMatch(t, []string{"ay", "bx"}, paired(planes))
}

func TestARailHasOneFirstAddress(t *testing.T) {
	ways := pairPorts(append(mesh("a", "x"), mesh("a", "x")...))
	assert.Equal(t, []tier{firstAddress, otherAddress}, []tier{ways[0].tier, ways[1].tier})
}
