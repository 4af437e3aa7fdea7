package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/verbline/verbline/internal/verbs"
)

const (
	fullMember = 0x8000 // This bit of a partition key marks a full member.
	maxPKeys   = 8      // A site lists no more keys than this, to keep an offer short.

	maxServiceLevel = 15
)

// A Site is how a port is reached without rdma_cm, as on InfiniBand without IPoIB.
type Site struct {
	LID      uint16     // LID is the port's local identifier on InfiniBand.
	GID      netip.Addr // GID is the port's global identifier.
	Ethernet bool       // Ethernet is set for RoCE, and clear for InfiniBand.
	MTU      int        // MTU is the port's active MTU, in bytes.
	PKeys    []uint16   // PKeys are the keys of the port's partitions, eight at most.

	GlobalRoute  bool  // GlobalRoute is set if packets to the port need a global route header, as under SR-IOV.
	ServiceLevel uint8 // ServiceLevel, up to 15, is for the packets that it sends on InfiniBand. Zero takes the peer's.
}

// A LocalSite is a site of this host.
type LocalSite struct {
	Site // Site is the part that a peer is told.

	device   string
	port     uint8
	gidIndex uint8
	pkeyAt   []uint16 // It holds the table index of each of PKeys.
}

// An Identity is what a peer needs to connect to a queue pair without rdma_cm.
type Identity struct {
	Site  Site   // Site is the queue pair's port, with only the partition key that is in use.
	QP    uint32 // QP is the queue pair's number.
	PSN   uint32 // PSN is the sequence number of the first packet that it sends.
	Reads uint8  // Reads is the most RDMA READs that it serves at once.
}

type byHandState struct {
	serviceLevel uint8
	gidIndex     uint8
	psn          uint32
}

// findSites opens only the devices that can have a site.
func (h *Host) findSites(sel Selector, roce bool) ([]LocalSite, error) {
	names, err := h.deviceNames(sel)
	if err != nil {
		return nil, err
	}
	all := len(names)
	if !roce {
		driver, _ := h.load() // It has listed the devices.
		names = slices.DeleteFunc(names, driver.LacksInfiniBand)
	}
	var sites []LocalSite
	var cause error
	err = h.eachPortOf(names, sel, func(dev *device, port Port) bool {
		if !dev.attr.IWARP && (roce || port.Protocol == "InfiniBand") {
			site, err := dev.site(uint8(port.Num))
			if err == nil {
				sites = append(sites, site)
			}
			cause = cmp.Or(cause, err)
		}
		return true
	})
	if len(sites) == 0 {
		err = cmp.Or(err, cause)
	}
	if len(names) < all && !verbs.IsShortage(err) {
		return sites, nil // The devices that were passed over may well work.
	}
	return sites, err
}

func (d *device) site(num uint8) (LocalSite, error) {
	op := fmt.Sprintf("query port %d", num)
	attr, err := d.raw.Port(num)
	if err != nil {
		return LocalSite{}, opError(op, d.name, err)
	}
	s := LocalSite{Site: Site{LID: attr.LID, Ethernet: attr.Ethernet, MTU: attr.MTU, GlobalRoute: attr.GRHRequired}, device: d.name, port: num}

	// InfiniBand's first GID is the port's own. On RoCE no index is portable.
	gids, best := min(attr.GIDs, 256), -1
	if !attr.Ethernet {
		gids = 1
	}
	for i := range gids {
		entry, err := d.raw.GID(num, i)
		if rank := gidRank(entry); err == nil && entry.GID != [16]byte{} && rank > best {
			best, s.GID, s.gidIndex = rank, netip.AddrFrom16(entry.GID), uint8(i)
		}
	}
	for i := 0; i < attr.PKeys && len(s.PKeys) < maxPKeys; i++ {
		pkey, err := d.raw.PKey(num, i)
		if verbs.IsShortage(err) {
			return LocalSite{}, opError(op, d.name, err)
		}
		if err == nil && pkey&^fullMember != 0 {
			s.PKeys, s.pkeyAt = append(s.PKeys, pkey), append(s.pkeyAt, uint16(i))
		}
	}
	if best < 0 || len(s.PKeys) == 0 {
		return LocalSite{}, opError(op, d.name, fmt.Errorf("%w: it has no GID or no partition", ErrPortDown))
	}
	return s, nil
}

// gidRank prefers RoCE v2, then addresses that can be routed, then IPv4.
func gidRank(entry verbs.GIDEntry) (rank int) {
	addr := netip.AddrFrom16(entry.GID)
	for _, good := range []bool{entry.Type == verbs.GIDRoCEv2, !addr.IsLinkLocalUnicast(), addr.Is4In6()} {
		rank *= 2
		if good {
			rank++
		}
	}
	return rank
}

// Reaches reports whether s and peer look to be on one fabric and in one partition.
func (s LocalSite) Reaches(peer Site) bool { return s.sharedPKey(peer) >= 0 }

// sharedPKey returns the index in s.PKeys of a partition in which s can reach peer,
// or -1.
func (s LocalSite) sharedPKey(peer Site) int {
	mine, theirs := s.GID.As16(), peer.GID.As16()
	sameFabric := s.GID.Is4In6() == peer.GID.Is4In6()
	if !s.Ethernet {
		sameFabric = [8]byte(mine[:]) == [8]byte(theirs[:]) // These bytes are the subnet prefix.
	}
	if s.Ethernet != peer.Ethernet || !sameFabric {
		return -1
	}
	return slices.IndexFunc(s.PKeys, func(own uint16) bool {
		return slices.ContainsFunc(peer.PKeys, func(other uint16) bool {
			return own|fullMember == other|fullMember && (own|other)&fullMember != 0
		})
	})
}

// QueuePairAt returns a queue pair at site that can reach peer, and its identity.
// Post receives, swap identities, then call [QueuePair.Join].
func (h *Host) QueuePairAt(site LocalSite, peer Site, opts Options) (*QueuePair, Identity, error) {
	if h.isZero() {
		return nil, Identity{}, zeroError(h)
	}
	shared := site.sharedPKey(peer)
	if shared < 0 {
		return nil, Identity{}, &OpError{Op: fmt.Sprintf("reach GID %v", peer.GID), Device: site.device, Err: ErrNoRoute,
			Hint: "the two ports share no subnet and partition; see the subnet manager's settings"}
	}
	q, err := h.newQueuePair(site.device, site.port)
	if err != nil {
		return nil, Identity{}, err
	}
	q.trafficClass, q.byHand = opts.TrafficClass, &byHandState{serviceLevel: site.ServiceLevel, gidIndex: site.gidIndex, psn: rand.Uint32N(1 << 24)}
	attr := verbs.QPAttr{State: verbs.StateInit, Port: site.port, PKeyIndex: site.pkeyAt[shared]}
	if err := q.move(&attr, verbs.MaskState|verbs.MaskPort|verbs.MaskPKeyIndex|verbs.MaskAccess); err != nil {
		q.Close()
		return nil, Identity{}, err
	}
	self := Identity{Site: site.Site, QP: q.qp.Num(), PSN: q.byHand.psn, Reads: clampReads(maxReads, q.dev.attr.MaxReadsIn)}
	self.Site.MTU, self.Site.PKeys = q.port.MTU, site.PKeys[shared:shared+1]
	return q, self, nil
}

// Join connects a queue pair from [Host.QueuePairAt] to peer's.
func (q *QueuePair) Join(peer Identity) error {
	if q.isZero() {
		return zeroError(q)
	}
	if q.byHand == nil {
		return errors.New("rdma: Join needs a queue pair from QueuePairAt")
	}
	attr := verbs.QPAttr{
		State: verbs.StateRTR, MTU: peer.Site.MTU, DestQP: peer.QP, RecvPSN: peer.PSN,
		MaxReadsIn: maxReads,
		Path: verbs.Path{
			Port: uint8(q.port.Num), DLID: peer.Site.LID,
			Global: q.portAttr.Ethernet || q.portAttr.GRHRequired || peer.Site.GlobalRoute,
			DGID:   peer.Site.GID.As16(), SGIDIndex: q.byHand.gidIndex, HopLimit: 64,
		},
	}
	if !q.portAttr.Ethernet {
		attr.Path.ServiceLevel = cmp.Or(q.byHand.serviceLevel, peer.Site.ServiceLevel) & maxServiceLevel
	}
	err := q.move(&attr, verbs.MaskState|verbs.MaskPath|verbs.MaskMTU|verbs.MaskDestQP|verbs.MaskRecvPSN|
		verbs.MaskMaxReadsIn|verbs.MaskMinRNRTimer)
	if err != nil {
		return err
	}
	attr = verbs.QPAttr{State: verbs.StateRTS, SendPSN: q.byHand.psn, MaxReadsOut: peer.Reads}
	return q.move(&attr, verbs.MaskState|verbs.MaskSendPSN|verbs.MaskMaxReadsOut|
		verbs.MaskTimeout|verbs.MaskRetryCount|verbs.MaskRNRRetry)
}
