package wire

import (
	"encoding/json"
	"net/netip"
	"reflect"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// checkRepeat sends a line, and then the same after a change. JSON itself is the judge.
func checkRepeat(t *testing.T, line *Line, change func(*Line)) {
	for range 2 {
		want, err := json.Marshal(line)
		require.NoError(t, err)
		body, err := line.marshal()
		require.NoError(t, err)
		assert.Equal(t, string(want), string(body))

		got, err := unmarshal(want)
		require.NoError(t, err)
		assert.Equal(t, line, got)
		change(got) // A reader may change its copy.
		change(line)
	}
}

func TestRepeatedOffersAreToldApart(t *testing.T) {
	require.Equal(t, 9, reflect.TypeFor[Offer]().NumField(), "a pattern must look at a new field")
	for _, change := range []func(*Line){
		func(*Line) {},
		func(l *Line) { l.Offer.Window++ },
		func(l *Line) { l.Offer.Kind = KindMessages },
		func(l *Line) { l.Offer.Refusal.Passing = true },
		func(l *Line) { l.Offer.Token = []byte{1} },
		func(l *Line) { l.Offer.Endpoints = []Endpoint{{MTU: 1}} },
		func(l *Line) { l.Offer.Sites = []Site{{LID: 1}} },
		func(l *Line) { l.Offer.TrafficClass = 1 },
		func(l *Line) { l.Offer.Ports = []Port{{Name: "mlx5_0:1"}} },
		func(l *Line) { l.Offer.FirstPort = 1 },
		func(l *Line) { l.Ready = &Ready{} },
	} {
		checkRepeat(t, &Line{Offer: &Offer{Refusal: &Reason{Code: "lazy"}}}, change)
	}
}

func TestRepeatedHellosAreToldApart(t *testing.T) {
	require.Equal(t, 5, reflect.TypeFor[Hello]().NumField(), "a pattern must look at a new field")
	for _, change := range []func(*Line){
		func(*Line) {},
		func(l *Line) { l.Hello.From = netip.MustParseAddrPort("[2001:db8::1]:65535") },
		func(l *Line) { l.Hello.From = netip.MustParseAddrPort(`[fe80::1%"]:1`) },
		func(l *Line) { l.Hello.From = netip.AddrPort{} },
		func(l *Line) { l.Hello.Strict = true },
		func(l *Line) { l.Hello.Kind = KindMessages },
		func(l *Line) { l.Hello.BypassProxy = true },
		func(l *Line) { l.Hello.Later = nil },
		func(l *Line) { l.Hello.Later.Text = `"from":"192.0.2.1:1"` },
		func(l *Line) { l.Ready = &Ready{} },
	} {
		checkRepeat(t, &Line{Hello: &Hello{From: netip.MustParseAddrPort("192.0.2.1:1"), Later: &Reason{Code: "lazy"}}}, change)
	}
}

func TestBareLinesAreToldApart(t *testing.T) {
	for _, change := range []func(*Line){
		func(l *Line) { l.Ready.Identity = &Identity{QP: 1} },
		func(l *Line) { l.Verdict = &Verdict{} },
	} {
		checkRepeat(t, &Line{Ready: &Ready{}}, change)
	}
	for _, change := range []func(*Line){
		func(l *Line) { l.Verdict.Refusal = &Reason{Code: "path"} },
		func(l *Line) { l.Verdict.More = true },
		func(l *Line) { l.Verdict.Contact = &Contact{} },
		func(l *Line) { l.Ready = &Ready{} },
	} {
		checkRepeat(t, &Line{Verdict: &Verdict{}}, change)
	}
}
