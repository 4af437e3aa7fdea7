package wire

import (
	"bytes"
	"reflect"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRepeatedOffersAreToldApart(t *testing.T) {
	require.Equal(t, 7, reflect.TypeFor[Offer]().NumField(), "onlyRefuses or refusesLike must look at a new field")
	for _, change := range []func(*Line){
		func(*Line) {},
		func(l *Line) { l.Offer.Window++ },
		func(l *Line) { l.Offer.Kind = KindMessages },
		func(l *Line) { l.Offer.Refusal.Passing = true },
		func(l *Line) { l.Offer.Token = []byte{1} },
		func(l *Line) { l.Offer.Endpoints = []Endpoint{{MTU: 1}} },
		func(l *Line) { l.Offer.Sites = []Site{{LID: 1}} },
		func(l *Line) { l.Offer.TrafficClass = 1 },
		func(l *Line) { l.Ready = &Ready{} },
	} {
		line := &Line{Offer: &Offer{Refusal: &Reason{Code: "lazy"}}}
		for range 2 {
			encoded, err := line.Encode(ListenerWord)
			require.NoError(t, err)
			decoded, err := ReadLine(bytes.NewReader(encoded), ListenerWord)
			require.NoError(t, err)
			assert.Equal(t, line, decoded)
			decoded.Offer.Refusal.Text = "a reader may change its copy"
			change(line)
		}
	}
}
