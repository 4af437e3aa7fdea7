package failover

import (
	"regexp"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

var protocolWords = regexp.MustCompile(`UDP 4791|RDMA port|partition|firewall`)

// fitsProtocol wants a guess, with all of the words that belong to the protocol and no others.
func fitsProtocol(tb testing.TB, profile simdev.Profile, err error) {
	tb.Helper()
	want := []string{"firewall", "UDP 4791"}
	if profile.IWARP {
		want = []string{"firewall", "RDMA port"}
	} else if profile.InfiniBand {
		want = []string{"partition"}
	}
	require.ErrorContains(tb, err, "perhaps")
	assert.Equal(tb, want, protocolWords.FindAllString(err.Error(), -1), "%v", err)
}

func TestHintOfAFailoverFitsTheProtocol(t *testing.T) {
	onEachStall(t, conn.Config{}, conn.Config{}, func(b *rig.Bubble, stall func()) {
		client, server := b.Connect(b.Client)
		failsOverAfter(b, stall, client, server)
		fitsProtocol(b, b.Profile, rig.FallbackOf(b, client))
		fitsProtocol(b, b.Profile, rig.FallbackOf(b, server))
	})
}

func TestSetUpOnADeadPathFailsInTimeWithAHintThatFits(t *testing.T) {
	onEachStall(t, rig.Strict, rig.Strict, func(b *rig.Bubble, stall func()) {
		stall()
		fitsProtocol(b, b.Profile, failedDial(b))
	})
}

func TestProofThatIsLostUnderALongPathTimeoutBlamesTheMTU(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := rig.NewBubble(t, rig.NewFabric(t), simdev.MLX5(), rig.Strict, rig.Strict)
		b.TCPLatency = 100 * time.Millisecond
		time.AfterFunc(250*time.Millisecond, b.Fabric.Cut) // The queue pairs have connected, and the ready line is on its way.
		assert.ErrorContains(b, failedDial(b), "a hop's MTU may be too small")
	})
}

// failedDial returns the error of a dial that must blame the path, within the handshake's own time.
func failedDial(b *rig.Bubble) error {
	socket, _ := b.Sockets.Dial(b.TCPLatency)
	began := time.Now()
	_, err := b.Client.DialOver(b.Context(), socket)
	assert.Equal(b, conn.ReasonPath, rig.ReasonOf(b, err).Reason)
	assert.LessOrEqual(b, time.Since(began), 5*time.Second+4*b.TCPLatency)
	return err
}
