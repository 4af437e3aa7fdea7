package handshake

import (
	"encoding/json"
	"net/netip"
	"reflect"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// A forger lays JSON over one of the lines that an honest side sends.
type forger struct {
	Lines
	left    int // lines until that one
	patch   []byte
	changed bool
}

func (f *forger) Send(line *wire.Line) error {
	if f.left--; f.left == -1 {
		var honest, forged wire.Line
		encoded, _ := json.Marshal(line)
		_, _ = json.Unmarshal(encoded, &honest), json.Unmarshal(encoded, &forged)
		_ = json.Unmarshal(f.patch, &forged) // What fitted has been applied.
		line, f.changed = &forged, !reflect.DeepEqual(honest, forged)
	}
	return f.Lines.Send(line)
}

// The bits of a forgery's setup. The lowest two count lines.
const (
	byListener = 4 << iota
	withoutCM
	onIWARP
	lazily
	featureless
	onTwoRails // The faster one fails its proof, so there is a second round.
)

var forgeries = []struct {
	setup byte
	patch string
}{
	{0, `{}`}, {withoutCM, `{}`}, {onIWARP, `{}`},
	{0, `{"hello":null}`},
	{0, `{"hello":{"version":0,"window":-1}}`},
	{0, `{"hello":{"kind":"other","from":"10.0.0.1:1","bypass_proxy":true,"strict":true}}`},
	{1, `{"verdict":{"refusal":{"code":"new","text":"a\u001b[2J\nb"}}}`},
	{1, `{"verdict":null,"ready":{}}`},
	{withoutCM + 1, `{"pair":{"token":"AAAAAAAAAAAAAAAAAAAAAA=="}}`},
	{withoutCM + 1, `{"pair":{"site":-1}}`},
	{withoutCM + 1, `{"pair":{"site":1}}`},
	{withoutCM + 1, `{"pair":{"identity":{"qp":4294967295,"psn":4294967295,"reads":255}}}`},
	{withoutCM + 1, `{"pair":{"identity":{"site":{"lid":0,"gid":"","mtu":-1,"pkeys":[]}}}}`},
	{withoutCM + 1, `{"pair":{"identity":{"site":{"ethernet":true,"mtu":300,"pkeys":[1,2]}}}}`},
	{byListener, `{"offer":null}`},
	{byListener, `{"offer":{"refusal":{"code":"memory","text":"\u0000"}}}`},
	{byListener, `{"offer":{"token":"AA==","window":1073741825}}`},
	{byListener, `{"offer":{"token":"AAAAAAAAAAAAAAAAAAAAAA==","traffic_class":255}}`},
	{byListener, `{"offer":{"endpoints":[{"mtu":-1,"iwarp":true},{"addr":""},{"addr":"[fe80::1%x]:0"}]}}`},
	{byListener + onIWARP, `{"offer":{"endpoints":[{"addr":"0.0.0.0:1"}],"sites":[{"gid":"::"}]}}`},
	{byListener + withoutCM, `{"offer":{"sites":[{"mtu":0,"lid":65535}]}}`},
	{byListener + withoutCM + 1, `{"ready":{"identity":null}}`},
	{byListener + withoutCM + 1, `{"ready":{"identity":{"qp":0,"site":{"mtu":1,"pkeys":null}}}}`},
	{byListener + 1, `{"ready":null,"verdict":{}}`},
	{byListener + 2, `{"verdict":null}`},
	{featureless, `{}`}, {lazily, `{}`}, {lazily + featureless, `{}`},
	{0, `{"hello":{"later":{"code":"new","text":"\u001b","passing":true}}}`},
	{0, `{"hello":{"later":{},"strict":true}}`},
	{lazily, `{"hello":{"later":{"passing":false}}}`},
	{byListener + lazily, `{"offer":{"features":0}}`},
	{byListener + lazily, `{"offer":{"strict":true}}`},
	{byListener + lazily, `{"offer":{"refusal":null}}`},
	{1, `{"verdict":{"refusal":{"code":"proxy","passing":true}}}`},
	{onTwoRails, `{}`}, {onTwoRails + withoutCM, `{}`}, {onTwoRails + onIWARP, `{}`}, {onTwoRails + featureless, `{}`},
	{1, `{"verdict":{"refusal":{"code":"path"},"more":true}}`},
	{onTwoRails + 1, `{"verdict":{"more":false}}`},
	{onTwoRails + 1, `{"verdict":{"refusal":null}}`},
	{onTwoRails + 2, `{"verdict":{"refusal":{"code":"path"},"more":true}}`},
	{onTwoRails + byListener, `{"offer":{"ports":null,"first_port":7}}`},
	{onTwoRails + byListener, `{"offer":{"ports":[{"name":"","rate":-1,"load":-9}],"first_port":-1}}`},
	{onTwoRails + byListener, `{"offer":{"ports":[{"endpoints":[-1,99],"sites":[0]},{"rate":9223372036854775807,"load":9223372036854775807}]}}`},
	{onTwoRails + byListener + withoutCM, `{"offer":{"ports":[{"name":"a","sites":[0,1]},{"name":"a","sites":[1]}]}}`},
	{onTwoRails + byListener + 2, `{"verdict":{"more":false}}`},
	{onTwoRails + byListener + 3, `{"offer":null}`},
	{onTwoRails + byListener + 3, `{"offer":{"token":"AA=="}}`},
	{onTwoRails + byListener + 3, `{"offer":{"refusal":{"code":"memory"},"token":null}}`},
}

// FuzzHandshake forges one line between two honest sides. Both must come to an end
// in time, use the device properly, and leave nothing on it.
func FuzzHandshake(f *testing.F) {
	for _, forgery := range forgeries {
		f.Add(forgery.setup, []byte(forgery.patch))
	}
	f.Fuzz(func(t *testing.T, setup byte, patch []byte) {
		synctest.Test(t, func(t *testing.T) { forge(t, setup, patch) })
	})
}

func forge(t *testing.T, setup byte, patch []byte) {
	profile := simdev.MLX5()
	if setup&withoutCM != 0 {
		profile = simdev.QIB()
		profile.NoIPoIB = true
	} else if setup&onIWARP != 0 {
		profile = simdev.IRDMA()
	}
	fabric := simdev.NewFabric()
	devices := []simdev.Profile{profile}
	if setup&onTwoRails != 0 {
		devices = append(devices, profile)
		devices[0].Rate, devices[1].Rate, devices[1].Network = 100e9, 25e9, 1
	}
	sims := []*simdev.Host{fabric.NewHost(devices...), fabric.NewHost(devices...)}
	if setup&(onTwoRails|featureless) == onTwoRails {
		sims[1].DropOver(sims[1].DeviceNames()[0], 1024)
	}
	dialler, listener := &Side{Settings: Settings{Host: rdma.NewHost(sims[0])}}, &Side{Settings: Settings{Host: rdma.NewHost(sims[1])}}
	dialler.Features, dialler.Lazy = wire.Supported, setup&lazily != 0
	if setup&featureless == 0 {
		listener.Features = wire.Supported
	}
	stop := listener.Listen()

	dialled, accepted := testbed.Sockets(0)
	lines := []Lines{&Socket{Conn: dialled, Dialler: true}, &Socket{Conn: accepted}}
	liar := int(setup&byListener) / byListener
	forger := &forger{Lines: lines[liar], left: int(setup & 3), patch: patch}
	lines[liar] = forger

	from, to := netip.MustParseAddrPort("127.0.0.1:2"), netip.MustParseAddrPort("127.0.0.1:1")
	sides := []func() (Outcome, error){
		func() (Outcome, error) {
			call := Call{Local: from, Remote: to, Timeout: DialTimeout, Later: dialler.Postponement(nil)}
			if err := dialler.Hello(lines[0], call); err != nil {
				return Outcome{}, err
			}
			return dialler.receiveAndDial(t.Context(), lines[0], call)
		},
		func() (Outcome, error) {
			line, err := lines[1].Receive()
			if err != nil {
				return Outcome{}, err
			}
			return listener.Answer(t.Context(), lines[1], line.Hello, Call{Local: to, Remote: from})
		},
	}
	var outcomes [2]Outcome
	var running sync.WaitGroup
	began := time.Now()
	for i, socket := range []*testbed.Socket{dialled, accepted} {
		require.NoError(t, socket.SetDeadline(began.Add(15*time.Second)))
		running.Go(func() {
			var err error
			if outcomes[i], err = sides[i](); err != nil {
				socket.Close()
			} else {
				assert.NotEqual(t, outcomes[i].Link == nil, outcomes[i].Refusal == nil, "a link or a refusal")
			}
		})
	}
	running.Wait()
	assert.LessOrEqual(t, time.Since(began), 15*time.Second)

	for _, outcome := range outcomes {
		if refusal := outcome.Refusal; refusal != nil {
			assert.Contains(t, codes, refusal.Code)
			assert.Equal(t, wire.Printable([]byte(refusal.Error())), refusal.Error())
		}
		if !forger.changed {
			late := setup&(lazily|featureless) == lazily
			assert.Equal(t, []bool{late, !late}, []bool{outcome.Late, outcome.Link != nil}, "%v", outcome.Refusal)
		}
		if outcome.Late {
			assert.True(t, outcome.Refusal != nil && !outcome.Peer.Strict && outcome.Features.Has(wire.LateRDMA), "%+v", outcome)
		}
		if outcome.Link != nil {
			assert.Nil(t, checkTerms(outcome.Peer, false))
			outcome.Link.Discard()
		}
	}
	dialled.Close()
	accepted.Close()
	stop()
	dialler.Close()
	time.Sleep(5 * time.Second)
	assert.Empty(t, listener.expected)
	assert.Empty(t, fabric.Violations())
	for _, sim := range sims {
		assert.Zero(t, sim.Live())
	}
}
